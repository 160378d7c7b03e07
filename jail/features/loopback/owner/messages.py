"""The answer to one DNS query. No I/O."""

from collections.abc import Callable

import dns.exception
import dns.flags
import dns.message
import dns.opcode
import dns.rcode
import dns.rdataclass
import dns.rrset
from dns.rdatatype import AAAA, A

from jail.policy.hosts import address_of, is_own_name, normalise

_SECONDS_TO_KEEP = 60


def answer(wire: bytes, look_up: Callable[[str], str | None]) -> bytes | None:
    """None for what is no query. `look_up` gives a name's IPv4 address, if it is to have one."""
    try:
        query = dns.message.from_wire(wire, question_only=True)
        response = dns.message.make_response(query, recursion_available=True)
    except (dns.exception.DNSException, ValueError):
        return None
    response.flags |= dns.flags.AA
    is_plain = query.opcode() == dns.opcode.QUERY and len(query.question) == 1
    if not is_plain or (question := query.question[0]).rdclass != dns.rdataclass.IN:
        response.question = []
        response.set_rcode(dns.rcode.REFUSED)
    elif not (records := _records(question.name.to_text(), look_up)):
        response.set_rcode(dns.rcode.NXDOMAIN)
    elif address := records.get(question.rdtype):
        response.answer.append(
            dns.rrset.from_text(question.name, _SECONDS_TO_KEEP, "IN", question.rdtype, address)
        )
    return response.to_wire()


def _records(spelled: str, look_up: Callable[[str], str | None]) -> dict[int, str]:
    try:
        name = normalise(spelled)
    except ValueError:
        return {}
    if is_own_name(name):
        return {A: "127.0.0.1", AAAA: "::1"}
    if address_of(name) or name.endswith(".arpa"):  # A reverse lookup, which reaches for no host.
        return {}
    return {A: address} if (address := look_up(name)) else {}
