//! What EFA's vendor errors mean. They are `efa_io_comp_status` in libefa's `efa_io_defs.h`.

use crate::kinds::Status;

/// The cause, if libefa can report `vendor_error` with `status`, and that does not say the same. It
/// gives `General` for a code that is newer than itself.
pub(super) fn cause(status: Status, vendor_error: u32) -> Option<&'static str> {
    let (usual, cause) = match vendor_error {
        0x2 => {
            (Status::LocalOperation, "the queue pair has failed inside the card: make a new one")
        }
        0x3 => (Status::LocalOperation, "the card, or this queue pair, lacks this operation"),
        0x4 => (Status::LocalOperation, "the card does not accept the address handle"),
        0x5 => (Status::LocalProtection, "the local key does not cover this range or this use"),
        0x6 => (Status::LocalLength, "the message is too long for the card or for its receive"),
        0x7 => (Status::RemoteAccess, "the key, range or right is wrong at the peer"),
        0x8 => (Status::RemoteAbort, "the peer's card has reset its connection with ours"),
        0x9 => (
            Status::RemoteQpMissing,
            "the peer has no working queue pair with that number and Q_Key, as after a restart",
        ),
        0xa => (Status::RnrRetryExceeded, "the peer had no receive posted"),
        0xb => (Status::RemoteInvalidRequest, "the peer's receive was shorter than the message"),
        0xc => (Status::BadResponse, "the peer answered with a status that the card does not know"),
        0xd => (Status::ResponseTimeout, "the peer's card has stopped answering"),
        0xe => (Status::RemoteOperation, "the peer must hold an address handle for the requester"),
        0xf => (
            Status::ResponseTimeout,
            "the peer's card has never answered: check that it is up and in this subnet, and that \
             the security group allows all traffic to and from itself",
        ),
        0x12 => (
            Status::RemoteInvalidRequest,
            "the two queue pairs differ in a feature: turn unsolicited writes on at both or neither",
        ),
        _ => return None,
    };
    let is_in_the_hint = [0x7, 0x9, 0xa].contains(&vendor_error);
    (status == Status::General || status == usual && !is_in_the_hint).then_some(cause)
}
