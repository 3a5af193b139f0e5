"""`recipes train`: a user's model and data, through the trainer that certified the image."""
