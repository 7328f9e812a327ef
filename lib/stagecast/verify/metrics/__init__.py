"""Task metrics. Each keeps a few numbers a frame, so that frames stream and can be resampled."""
