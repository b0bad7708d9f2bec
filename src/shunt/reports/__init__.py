"""What a run leaves and shows: its folder, its rates, the terminal, trackers and the HTML pages. No torch."""
