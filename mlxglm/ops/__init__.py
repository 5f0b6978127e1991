"""The few hot operations, behind one protocol with three back ends."""
