"""The copy-move branch: matches keypoints, aligns the matched windows, then verifies them.

Shape letters: N keypoints, M matches, K hypotheses, S a window's side length.
"""
