"""Checks EXIF for consistency, and reads its position."""

import math
from contextlib import suppress
from datetime import datetime, timedelta

from PIL.ExifTags import GPS, Base

from tfedge.imaging.metadata import Headers, decode_text
from tfedge.imaging.provenance.fields import GpsPosition

ASPECT_RATIO_TOLERANCE = 0.02
# Time zones span 26 hours, and each date can be in any of them.
DATE_TOLERANCE = timedelta(hours=26)
# Unset clocks count from the first two, and Qualcomm's camera driver writes the last.
PLACEHOLDER_DATES = datetime(1970, 1, 1), datetime(1980, 1, 6), datetime(2002, 12, 8, 12)


def has_dimension_mismatch(headers: Headers, width: int, height: int) -> bool:
    """Whether EXIF states another aspect ratio. Resizing and rotation are too common to flag."""
    sides = [headers.exif.get(tag) for tag in (Base.ExifImageWidth, Base.ExifImageHeight)]
    if len(stated := [side for side in sides if isinstance(side, int) and side > 0]) < 2:
        return False
    short_side, long_side = sorted((width, height))
    expected = long_side * min(stated) / max(stated)
    return abs(short_side - expected) > max(1, ASPECT_RATIO_TOLERANCE * expected)


def has_date_mismatch(headers: Headers) -> bool:
    """Whether the capture date follows the modification, or differs from another record of it."""
    if not (captured := _parse_date(headers.exif.get(Base.DateTimeOriginal))):
        return False
    modified = _parse_date(headers.exif.get(Base.DateTime))
    digitized = _parse_date(headers.exif.get(Base.DateTimeDigitized))
    gps_midnight = _parse_date(f"{decode_text(headers.gps.get(GPS.GPSDateStamp))} 00:00:00")
    # Local time is within 14 hours of UTC, which is within 12 hours of that day's noon.
    gps_noon = gps_midnight and gps_midnight + timedelta(hours=12)
    if modified and captured - modified > DATE_TOLERANCE:
        return True
    return any(date and abs(date - captured) > DATE_TOLERANCE for date in (digitized, gps_noon))


def _parse_date(value: object) -> datetime | None:
    with suppress(ValueError):
        date = datetime.fromisoformat(decode_text(value)[:19].replace(":", "-", 2))
        return None if date in PLACEHOLDER_DATES or date.tzinfo else date
    return None


def read_position(headers: Headers) -> GpsPosition | None:
    """Return the EXIF position, or None if it is absent, incomplete or out of range."""
    tags = headers.gps
    latitude = _parse_angle(tags.get(GPS.GPSLatitude), tags.get(GPS.GPSLatitudeRef), "NS")
    longitude = _parse_angle(tags.get(GPS.GPSLongitude), tags.get(GPS.GPSLongitudeRef), "EW")
    is_valid = abs(latitude) <= 90 and abs(longitude) <= 180  # False for NaN.
    # Devices without a fix write zeros.
    return GpsPosition(latitude, longitude) if is_valid and (latitude or longitude) else None


def _parse_angle(value: object, reference: object, hemispheres: str) -> float:
    """Convert degrees, minutes and seconds to degrees, negative in `hemispheres[1]`, or to NaN."""
    sign = dict(zip(hemispheres, (1, -1), strict=True)).get(decode_text(reference)[:1].upper())
    if sign is None or not isinstance(value, tuple):
        return math.nan
    return round(sign * sum(float(part) / 60**index for index, part in enumerate(value[:3])), 7)
