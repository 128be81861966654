"""A reader for each way of saving quantised weights. Codes stay in their mapped files until needed."""
