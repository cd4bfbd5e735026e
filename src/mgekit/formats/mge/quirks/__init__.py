"""The bugs of MegEngine's dumper, and the requirements of its loader."""
