"""The reserve standards: from a block's cash flows to the figures that are filed."""
