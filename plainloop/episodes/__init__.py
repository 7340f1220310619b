"""Episodes: the model writes, gets an answer from a tool or a game, and goes on. Other runs never come here."""
