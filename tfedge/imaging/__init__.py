"""Image operations on Pillow and OpenCV: reading, orientation, masks, encoding and drawing."""
