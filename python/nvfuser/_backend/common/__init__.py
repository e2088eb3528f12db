"""What all stages share: questions about graphs and their tensors, torch's settings, and the user's report."""
