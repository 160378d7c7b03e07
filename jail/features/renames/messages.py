"""What the fork server asks of a launcher for a rename."""

from jail.protocol.message import Message

# In renameat2's unused sixth argument: this rename wants no help. Anyone may say so.
OWN_RENAME = 0x6A61696C5F6F776E


class CopyUp(Message):
    """With a channel, which is closed once the rename can go on."""

    old: bytes
    new: bytes
    swaps: bool
