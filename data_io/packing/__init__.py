"""Writing examples as TFRecords, for `lockstep pack` and for the image cache."""
