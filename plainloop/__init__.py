"""The installable part: one command, `plainloop new DIR`. Training does not use this folder."""
