"""What users declare or create: specs, declarations, and the calls of payload factories."""
