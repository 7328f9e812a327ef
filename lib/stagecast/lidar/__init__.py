"""LiDAR frames and the operations on them that detectors share.

Points are rows of x, y, z, intensity (0 to 255) and time lag (s). Boxes are rows of x, y, z, length,
width, height, yaw, vx, vy: geometric centre, yaw counter-clockwise from +x.
"""
