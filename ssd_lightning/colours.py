import colorsys


def colour(label: int) -> tuple[int, int, int]:
    """Returns a class's RGB colour: light enough for black text, and far in hue from its neighbours'."""
    red, green, blue = colorsys.hsv_to_rgb(label * 0.618034 % 1, 0.65 - 0.125 * (label % 3), 1)
    return round(255 * red), round(255 * green), round(255 * blue)
