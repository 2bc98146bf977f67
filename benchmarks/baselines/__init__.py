"""What a researcher would write without jaxlc."""
