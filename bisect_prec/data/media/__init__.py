"""Text, images and audio, made into arrays as the side files of the model's folder say."""
