"""From a trained model to what is served: lists for users, and exports."""
