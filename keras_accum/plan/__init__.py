"""Plans as graphs of nodes: how they are scheduled, checked and reported. No framework is here."""
