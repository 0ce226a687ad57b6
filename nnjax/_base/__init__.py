"""What every layer uses: argument checks, files, pytrees, flat jaxprs and export's hook."""
