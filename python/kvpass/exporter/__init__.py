"""Export options, the pipeline from checkpoint to artifact, and verification."""
