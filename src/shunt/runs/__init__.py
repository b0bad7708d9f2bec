"""What a run leaves and shows: its folder, logs, display, trackers and report."""
