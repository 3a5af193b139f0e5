"""Starting ranks (`launch`, which needs no torch), and the code that runs in one (`world`)."""
