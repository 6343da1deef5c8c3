"""What a fire is made of: its call, canvas and context, and its admission."""
