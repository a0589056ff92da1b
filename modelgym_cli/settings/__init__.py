"""What the user asked for, as frozen values that the CLI, the API and jobs pass whole."""
