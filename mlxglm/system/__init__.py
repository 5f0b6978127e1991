"""What the program needs from the operating system: files, threads, signals and staying awake."""
