"""What every layer uses: argument checks, files, pytrees and export's hook."""
