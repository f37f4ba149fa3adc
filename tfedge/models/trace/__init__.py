"""The trace branch: finds regions whose noise, sharpness or JPEG history is inconsistent."""
