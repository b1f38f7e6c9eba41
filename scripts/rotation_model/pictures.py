"""Pictures, textures and line art. None has an upright side, so they teach a model to leave photos alone."""

import cv2
import numpy as np

Shape = tuple[int, int]


def clouds(shape: Shape, cell: float, rng: np.random.Generator) -> np.ndarray:
    """Smooth random values around 0, which change over about `cell` pixels."""
    coarse = rng.standard_normal([int(side / cell) + 2 for side in shape], np.float32)
    return cv2.resize(coarse, shape[::-1], interpolation=cv2.INTER_CUBIC)


def _fractal(side: int, rng: np.random.Generator) -> np.ndarray:
    slope = rng.uniform(0, 0.9)
    total = sum(clouds((side, side), cell, rng) * cell**slope for cell in rng.uniform(1.5, 4) * 2.5 ** np.arange(5))
    return np.asarray(total / total.std())


def _leaves(side: int, rng: np.random.Generator) -> np.ndarray:
    """Shapes that hide each other, as things in a photo do."""
    image, longest, square = np.full((side, side), 128, np.uint8), rng.uniform(2.5, 5.5), rng.choice([0, 0.3, 0.9])
    for _ in range(int(np.exp(rng.uniform(4, 7.5)))):
        centre, shade = rng.integers(side, size=2), (int(rng.integers(256)),)
        axes = np.exp(rng.uniform(0, longest, 2)).astype(int)
        if (luck := rng.random()) < square:
            cv2.rectangle(image, centre.tolist(), (centre + axes).tolist(), shade, -1)
        elif luck < square + 0.3:
            cv2.fillPoly(image, [(centre + rng.normal(0, axes, (5, 2))).astype(np.int32)], shade, cv2.LINE_AA)
        else:
            cv2.ellipse(image, centre.tolist(), axes.tolist(), rng.uniform(0, 180), 0, 360, shade, -1, cv2.LINE_AA)
    return image.astype(np.float32)


def _strands(side: int, rng: np.random.Generator, *, ink: bool) -> np.ndarray:
    """Strokes that follow a field: fur and grass, or with `ink` the hatching of an engraving."""
    image, count = np.full((side, side), 255 if ink else 128, np.uint8), int(np.exp(rng.uniform(6, 9)))
    field = clouds((side, side), rng.uniform(20, 300), rng) * rng.uniform(0.1, 2) + rng.integers(4) * np.pi / 2
    starts = rng.integers(side, size=(count, 2))
    starts = starts[clouds((side, side), 120, rng)[tuple(starts.T)] > rng.uniform(-2, 0.3)]
    angles = field[tuple(starts.T)][:, None] + rng.normal(0, rng.uniform(0, 0.5), (len(starts), 5)).cumsum(1)
    steps = np.stack([np.cos(angles), np.sin(angles)], 2) * rng.exponential(rng.uniform(1, 9), (len(starts), 1, 1))
    for lines in np.array_split((starts[:, None, ::-1] + steps.cumsum(1)).astype(np.int32), 24):
        shade = int(rng.integers(60 if ink else 256))
        cv2.polylines(image, list(lines), False, (shade,), int(rng.choice([1, 1, 2, 3])), cv2.LINE_AA)
    return image.astype(np.float32)


def _pattern(side: int, rng: np.random.Generator) -> np.ndarray:
    """Something that repeats, such as cloth, a fence, bricks or a security print."""
    if rng.random() < 0.5:
        cell = clouds((int(rng.integers(6, 70)), int(rng.integers(6, 70))), rng.uniform(2, 14), rng)
        waves = np.tile(cell, [side // each + 1 for each in cell.shape])[:side, :side]
    else:
        y, x = np.indices((side, side), np.float32) + clouds((side, side), 150, rng) * rng.choice([0, 3, 25])
        waves = np.maximum(np.sin(x / rng.uniform(1, 12)), np.sin(y / rng.uniform(1, 12)) - rng.choice([0, 2]))
    return np.asarray(128 + 100 * np.tanh((waves - rng.uniform(0, 0.9)) * rng.uniform(1, 6)))


def _blots(side: int, rng: np.random.Generator) -> np.ndarray:
    """Spots, veins and ornaments."""
    noise = clouds((side, side), rng.uniform(3, 25), rng) + 0.5 * _fractal(side, rng)
    noise = rng.uniform(0.1, 0.5) - np.abs(noise) if rng.random() < 0.5 else noise - rng.uniform(0, 2)
    return np.asarray(128 - 120 * np.tanh(noise * rng.uniform(1, 10)))


def _layer(side: int, rng: np.random.Generator) -> np.ndarray:
    makers = [_leaves, _leaves, _pattern, _blots, lambda *both: 128 + 45 * _fractal(*both)]
    makers += [lambda *both: _strands(*both, ink=False), lambda *both: _strands(*both, ink=True)]
    layer = makers[rng.integers(len(makers))](side, rng).astype(np.float32)
    return cv2.GaussianBlur(layer, (0, 0), rng.choice([0.4, 0.8, 1.5]))


def picture(shape: Shape, rng: np.random.Generator) -> np.ndarray:
    """A grey picture of one or two materials, as float32."""
    side = max(shape)
    image = _layer(side, rng)
    if rng.random() < 0.6:
        share = np.clip(0.5 + clouds((side, side), rng.uniform(60, 250), rng) * rng.choice([0.2, 8]), 0, 1)
        image += share * (_layer(side, rng) - image)
    if rng.random() < 0.6:
        image = image * rng.uniform(0.4, 0.9) + 40 + rng.uniform(5, 35) * _fractal(side, rng)
    if rng.random() < 0.12:  # It is printed as a halftone.
        y, x = np.indices(image.shape, np.float32) / rng.uniform(0.6, 1.6)
        image = 128 + 4 * (image - 128 + 110 * np.sin(x) * np.sin(y))
    image = np.rot90(255 - image if rng.random() < 0.3 else image, rng.integers(4))
    return np.ascontiguousarray(np.clip(image[: shape[0], : shape[1]], 0, 255), np.float32)


def line_art(shape: Shape, rng: np.random.Generator) -> np.ndarray:
    """The boxes, arcs, curves and marks of a chart or a technical drawing, as white ink on black."""
    side = max(shape)
    ink, width = np.zeros((side, side), np.uint8), int(rng.choice([1, 2, 2, 3]))
    for _ in range(rng.integers(4, 45)):
        start, size, kind = rng.integers(side, size=2), np.exp(rng.uniform(1.5, 5.7, 2)).astype(int), rng.integers(7)
        filled, shade = (-1, (int(rng.integers(40, 256)),)) if rng.random() < 0.15 else (width, (255,))
        if kind < 2:
            cv2.rectangle(ink, start.tolist(), (start + size).tolist(), shade, filled)
        elif kind == 2:
            cv2.ellipse(ink, start.tolist(), (size // 2).tolist(), 0, 0, 360, shade, filled, cv2.LINE_AA)
        elif kind == 3:
            cv2.line(ink, start.tolist(), (start + rng.normal(0, 150, 2)).astype(int).tolist(), (255,), width)
        elif kind == 4:  # A barcode, or the ticks of an axis.
            for x in np.cumsum(rng.integers(2, 9, 40) * rng.choice([1, 3])):
                ink[start[1] : start[1] + size[1] // 3, start[0] + x : start[0] + x + rng.integers(1, 4)] = 255
        elif kind == 5:
            marker = int(rng.integers(7))
            for point in start + rng.normal(0, size, (rng.integers(30), 2)):
                cv2.drawMarker(ink, point.astype(int).tolist(), (255,), marker, 10, width, cv2.LINE_AA)
        else:
            angles = rng.uniform(0, 7) + rng.normal(0, rng.uniform(0.1, 0.9), 80).cumsum()
            curve = start + (np.stack([np.cos(angles), np.sin(angles)], 1) * rng.uniform(3, 9)).cumsum(0)
            cv2.polylines(ink, [curve.astype(np.int32)], False, (255,), width, cv2.LINE_AA)
    return np.ascontiguousarray(np.rot90(ink, rng.integers(4))[: shape[0], : shape[1]])
