"""Pure tensor functions on `keras.ops`.

Shape letters, here and in the rest of the package: B batch size; H, W image size in pixels;
h, w feature map size in cells; C channels; A anchors; R regions; G ground-truth boxes.
"""
