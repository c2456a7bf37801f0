"""JPEGs of every kind, and the kernel's decoder without the library behind it."""

import numpy as np
import simplejpeg
from PIL import Image, ImageCms

from oxe_loader.errors import DataError
from oxe_loader.images import decode_color, image_size_of, kernel
from tests.images.images import saved

SAMPLINGS = ["4:2:0", "4:2:2", "4:4:4"]


def decoded_by_kernel(file, size):
    """None if the kernel leaves the file."""
    out, exact = np.zeros((1, *size, 3), np.uint8), np.frombuffer(file, np.uint8).copy()
    arguments = (None, None), (exact,), out, None, None, None, (False, False, True, False, 2**24)
    return None if kernel.native.render(kernel.kernel_name(), kernel.scratch.workspace, *arguments) else out[0]


def is_decoded_alike(file):
    """Whether the kernel takes the file. Where it does, the library must take it too, and agree."""
    try:
        size = image_size_of(file)
    except DataError:
        size = stated_size(file)
    found = decoded_by_kernel(file, size) if size[0] * size[1] <= 2**20 else None
    assert found is None or np.array_equal(found, decode_color(file))
    return found is not None


def stated_size(file):
    at = file.find(b"\xff\xc0") + 5
    return [max(1, int.from_bytes(file[start : start + 2], "big")) for start in (at, at + 2)]


def segments(file):
    """(marker, body) up to the scan's, and the rest of the file."""
    at, found = 2, []
    while not found or found[-1][0] != 0xDA:
        stop = at + 2 + int.from_bytes(file[at + 2 : at + 4], "big")
        found.append((file[at + 1], file[at + 4 : stop]))
        at = stop
    return found, file[at:]


def edited(file, edit):
    found, rest = segments(file)
    parts = [bytes([0xFF, marker]) + (len(body) + 2).to_bytes(2, "big") + body for marker, body in edit(found)]
    return b"".join([file[:2], *parts, rest])


def with_quantizers(file, steps):
    table = bytes(steps.tolist())
    return edited(file, lambda found: [(one, body[:1] + table if one == 0xDB else body) for one, body in found])


def with_segment(marker, body):
    return lambda file: edited(file, lambda found: [*found[:-1], (marker, body), found[-1]])


def without(file, marker):
    return edited(file, lambda found: [one for one in found if one[0] != marker])


def joined_tables(found):
    tables = [(kind, b"".join(body for marker, body in found if marker == kind)) for kind in (0xC4, 0xDB)]
    return [*tables, *(one for one in found if one[0] not in (0xC4, 0xDB))]


def renamed(file, names):
    def rename(marker, body):
        body, places = bytearray(body), {0xC0: (6, 9, 12), 0xDA: (1, 3, 5)}.get(marker, ())
        for place, name in zip(places, names, strict=False):
            body[place] = name
        return marker, bytes(body)

    return edited(file, lambda found: [rename(*one) for one in found])


HARMLESS = {
    "zeros after the end": lambda file: file + bytes(999),
    "a comment": with_segment(0xFE, b"\xff\xd9\xff\xda"),
    "exif": with_segment(0xE1, b"Exif\0\0" + bytes(40)),
    "restarts turned off": with_segment(0xDD, bytes(2)),
    "no JFIF": lambda file: without(file, 0xE0),
    "tables in one segment": lambda file: edited(file, joined_tables),
    "components counted from 0": lambda file: renamed(file, b"\0\1\2"),
}
OTHER_KINDS = {
    "progressive": lambda image: saved(image, "JPEG", progressive=True),
    "grey": lambda image: saved(image[:, :, 0], "JPEG"),
    "cmyk": lambda image: saved(Image.fromarray(image).convert("CMYK"), "JPEG"),
    "narrow": lambda image: saved(image[:, :4], "JPEG"),
    "4:4:0": lambda image: simplejpeg.encode_jpeg(image, colorsubsampling="440"),
    "4:1:1": lambda image: simplejpeg.encode_jpeg(image, colorsubsampling="411"),
    "restarts": lambda image: with_segment(0xDD, b"\1\0")(saved(image, "JPEG")),
    "no Huffman tables, as from a webcam": lambda image: without(saved(image, "JPEG"), 0xC4),
    "RGB by its components' names": lambda image: renamed(without(saved(image, "JPEG"), 0xE0), b"RGB"),
    "RGB by Adobe's marker": lambda image: with_segment(0xEE, b"Adobe\0d" + bytes(5))(
        without(saved(image, "JPEG"), 0xE0)
    ),
    "a colour profile": lambda image: saved(
        image, "JPEG", icc_profile=ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    ),
}
