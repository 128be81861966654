"""The largest inputs that planning accepts. Each is far above any published model."""

MAX_CONFIG_BYTES = 16 * 2**20
MAX_CONFIG_DEPTH = 32
MAX_LAYERS = 1024
MAX_HEADS = 512
MAX_WIDTH = 2**20
MAX_DEVICES = MAX_HEADS
MAX_SHARE = 1024
MAX_CONTEXT = 2**31 - 1
MAX_SEQUENCES = 2**20
