"""One planned batch to NumPy arrays, in the caller, in threads or in processes. No framework is imported."""
