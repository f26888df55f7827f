"""The size that suits a start picture, and what another size crops off it."""

import math

Size = tuple[int, int]

_MOST_OBLONG = 4.0
"""A longer picture is cropped to this ratio of its sides."""


def shaped_like(picture: Size, area: int, step: int, width: int | None = None, height: int | None = None) -> Size:
    """A size of the picture's shape, in multiples of `step`. A side that is given stays, and else the area does."""
    aspect = min(max(picture[0] / picture[1], 1 / _MOST_OBLONG), _MOST_OBLONG)
    exact_height = height or (width / aspect if width else math.sqrt(area / aspect))

    def rounded(side: float) -> int:
        return max(1, round(side / step)) * step

    return width or rounded(exact_height * aspect), height or rounded(exact_height)


def describe_crop(picture: Size, size: Size, step: int) -> str:
    """What a centre crop to `size` removes. Empty if that is under a pixel."""
    scale = max(size[0] / picture[0], size[1] / picture[1])
    spare_width = picture[0] * scale - size[0]
    spare_height = picture[1] * scale - size[1]
    if max(spare_width, spare_height) < 1:
        return ""
    lost = 1 - math.prod(size) / (math.prod(picture) * scale**2)
    edges = "left and right" if spare_width > spare_height else "top and bottom"
    better = shaped_like(picture, math.prod(size), step)
    remedy = f": a size of {better[0]}x{better[1]} would keep its shape" if better != size else ""
    return (
        f"The {picture[0]}x{picture[1]} start picture was cropped to fill {size[0]}x{size[1]}, "
        f"which cut {max(lost, 0.01):.0%} of it off the {edges}{remedy}."
    )
