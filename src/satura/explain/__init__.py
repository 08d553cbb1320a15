"""Turns the search's reports into the text of `explain()` and the page of `satura explain --html`."""
