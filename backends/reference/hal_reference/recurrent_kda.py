"""To be written."""

recurrent_kda = None
