"""The tiles that the HTP keeps fp16 images in. A part-filled tile costs as much as a full one."""

TILE_HEIGHT, TILE_WIDTH, TILE_DEPTH = 8, 4, 32


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def depth_tiles(channels: int) -> int:
    return -(-channels // TILE_DEPTH)
