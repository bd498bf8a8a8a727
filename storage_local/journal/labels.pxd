cpdef unsigned int label_slot(
    slot, long long journal_id, long long sequence, long long timestamp_ms, int partition,
    int codec_id, str topic,
) except? 0
cpdef free_slot(slot)
