"""Where facts come from: roster files, HTTP services, or a client of the user's own."""
