"""From a photo to drawn boxes, with a detector that has a YOLOX-style head.

    python detect_boxes.py [MODEL PHOTO]

The model's input is a BGR image with pixels from 0 to 255. It returns a row for each cell of three
grids: the box's centre in cells, the logarithm of its size in cells, its objectness, and the class
scores. With no arguments, an analytic detector of coloured shapes runs on a generated image.
"""

import sys

import numpy as np
from PIL import Image, ImageDraw, ImageOps

import mgekit
from mgekit import ops

STRIDES = (8, 16, 32)


def detect_objects(model, photo, min_score=0.3):
    """Return the boxes in the photo's pixel coordinates, with their scores and classes."""
    (data,) = model.inputs
    size = data.shape[2:]
    prepare = mgekit.ImagePreparation(
        size=size, letterbox="corner", fill=114, resize_like="opencv", channels="bgr"
    )
    rows = mgekit.Session(model)(prepare(photo, data))[0][0]

    grids = [(size[0] // s, size[1] // s, s) for s in STRIDES]
    cells = np.array([(x, y, s) for h, w, s in grids for y in range(h) for x in range(w)])
    centres = (rows[:, :2] + cells[:, :2]) * cells[:, 2:]
    sizes = np.exp(rows[:, 2:4]) * cells[:, 2:]
    boxes = np.hstack([centres - sizes / 2, centres + sizes / 2])
    scores, classes = rows[:, 4] * rows[:, 5:].max(1), rows[:, 5:].argmax(1)

    kept = np.flatnonzero(scores > min_score)
    if kept.size:
        # Offset the boxes by class, so that NMS never compares different classes.
        offset_boxes = boxes[kept] + classes[kept, None] * 4 * max(size)
        best = ops.nms(offset_boxes.astype("float32"), scores[kept], 0.45, len(kept))
        kept = kept[mgekit.Session(mgekit.Model(best)).run()[0]]
    return (
        prepare.undo_points(boxes[kept], (photo.height, photo.width)),
        scores[kept],
        classes[kept],
    )


def build_shape_detector(size=256):
    """Each cell measures the coloured pixels around it. Its classes are blue, green and red."""
    image = ops.input("data", "float32", (1, 3, size, size))
    colours = ops.clip((image - ops.mean(image, axis=1, keepdims=True)) / 100, 0, 1)
    mass = ops.sum(colours, axis=1, keepdims=True)
    coordinates = np.indices((size, size), "float32")[None, ::-1] + 0.5
    levels = []
    for stride in STRIDES:

        def sum_neighbourhood(x, cells, stride=stride):
            window, padding = cells * stride, cells // 2 * stride
            return ops.avg_pool2d(x, window, stride, padding, "average") * cells**2

        total = sum_neighbourhood(mass, 7) + 1e-6
        centre = sum_neighbourhood(mass * coordinates, 7) / total
        variance = ops.maximum(
            sum_neighbourhood(mass * coordinates**2, 7) / total - centre**2, 1e-3
        )
        is_whole = ops.clip(1 - (sum_neighbourhood(mass, 9) - total) * 100, 0, 1)
        corners = np.indices((size // stride,) * 2, "float32")[None, ::-1]
        extent = ops.log(ops.sqrt(12 * variance) / stride)
        head = ops.concat(
            [centre / stride - corners, extent, is_whole, sum_neighbourhood(colours, 1)], 1
        )
        levels.append(head.reshape(1, 8, -1))
    return mgekit.Model({"rows": ops.concat(levels, 2).transpose(0, 2, 1)})


if __name__ == "__main__":
    if len(sys.argv) == 3:
        model = mgekit.load(sys.argv[1])
        photo = ImageOps.exif_transpose(Image.open(sys.argv[2])).convert("RGB")
    else:
        model, photo = build_shape_detector(), Image.new("RGB", (640, 400), "lightgray")
        photo.paste((255, 0, 0), (60, 80, 160, 150))
        photo.paste((0, 0, 255), (470, 220, 590, 360))
    boxes, scores, classes = detect_objects(model, photo)
    canvas = ImageDraw.Draw(photo)
    for box, score, index in zip(boxes.tolist(), scores, classes):
        canvas.rectangle(box, outline="black", width=3)
        canvas.text((box[0], box[1] - 12), f"class {index}: {score:.2f}", fill="black")
        print(f"class {index} ({score:.2f}) at {np.round(box).astype(int).tolist()}")
    photo.save("boxes.png")
