"""What arms at several sizes say about larger ones: trends and forecasts."""
