"""The workers: threads, or processes that write into shared memory."""
