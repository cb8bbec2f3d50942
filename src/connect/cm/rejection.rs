//! What the reasons for a refusal mean, in the InfiniBand CM that rdma_cm is built on.
//!
//! The numbers are those of the kernel's `ib_cm.h`. Linux sends only the reasons that have a name
//! here. The others come from other systems, and from programs inside a kernel.

use std::net::SocketAddr;

use crate::error::{Error, ErrorKind};

const TIMEOUT: i32 = 4;
const INVALID_SERVICE: i32 = 8;
const STALE_CONNECTION: i32 = 10;
const INVALID_GID: i32 = 12;
const INVALID_ALTERNATE_GID: i32 = 18;
const BY_CONSUMER: i32 = 28;
const VENDOR_OPTION: i32 = 35;

/// The statuses of the answer to a UD lookup.
const LOOKUP_UNSUPPORTED: i32 = 1;
const LOOKUP_REJECTED: i32 = 2;

/// The server `peer` has rejected our request.
pub(super) fn of_request(peer: SocketAddr, reason: i32, data: Vec<u8>) -> Error {
    let message = match reason {
        INVALID_SERVICE => return nobody_listens(peer),
        BY_CONSUMER => by_program(peer, &data),
        _ => format!("{peer} rejected the connection{}", because(reason, &data)),
    };
    Error::new(ErrorKind::Rejected, message).with_rejection_data(data)
}

/// The client `peer` has rejected our acceptance, or has taken its request back.
pub(super) fn of_acceptance(peer: SocketAddr, reason: i32, data: &[u8]) -> Error {
    let how = match reason {
        TIMEOUT | BY_CONSUMER => {
            let saying = saying(data).unwrap_or_default();
            return super::failure::vanished(peer, &format!("it gave up{saying}"));
        }
        _ => because(reason, data),
    };
    Error::new(ErrorKind::PeerVanished, format!("the client {peer} rejected our answer{how}"))
}

/// The server `peer` has answered a UD lookup with a `status` other than success.
pub(super) fn of_lookup(peer: SocketAddr, status: i32, data: Vec<u8>) -> Error {
    let refused = |why: &str| format!("{peer} refused the lookup (status {status}): {why}");
    let message = match status {
        LOOKUP_UNSUPPORTED => return nobody_listens(peer),
        LOOKUP_REJECTED => by_program(peer, &data),
        3 => refused("it has no queue pair to give. Try again later"),
        4 => refused(REDIRECTED),
        5 => refused(OTHER_VERSION),
        _ => refused(UNKNOWN),
    };
    Error::new(ErrorKind::Rejected, message).with_rejection_data(data)
}

fn nobody_listens(peer: SocketAddr) -> Error {
    let message = format!(
        "nobody listens on {peer}. Start the server first, and check its port and transport \
         (`rdma resource show cm_id` there)"
    );
    Error::new(ErrorKind::NobodyListening, message)
}

fn saying(data: &[u8]) -> Option<String> {
    let last = data.iter().rposition(|&byte| byte != 0)?;
    Some(format!(", saying \"{}\"", data[..=last].escape_ascii()))
}

fn by_program(peer: SocketAddr, data: &[u8]) -> String {
    match saying(data) {
        Some(saying) => format!("{peer} rejected the connection{saying}"),
        // The peer's kernel gives this same answer when no listener matches the address.
        None => format!(
            "the request to {peer} was turned away without a reason. Either nobody listens on that \
             {} address, and port {} is bound to another address or IP family of that host (see \
             `rdma resource show cm_id` there), or the program that listens refused the request, \
             or has too many waiting (see its log)",
            if peer.is_ipv4() { "IPv4" } else { "IPv6" },
            peer.port()
        ),
    }
}

const REDIRECTED: &str = "it redirects to another port, which rdma_cm does not follow. Call the \
    address of that port";
const OTHER_VERSION: &str = "it speaks another version of the connection protocol. Update the \
    older side";
const UNKNOWN: &str = "qpair does not know that number. Look at the peer's log";

fn because(reason: i32, data: &[u8]) -> String {
    let meaning = match reason {
        1..=3 => "it has no queue pair or other resource left. Try again later",
        TIMEOUT => "it had stopped waiting for us. Check the link, and try again",
        5 | 9 | 11 => {
            "it does not support this kind of connection. Check that its program serves RC"
        }
        6 | 7 | 30 => {
            "the two sides disagree on which exchange this is, as after a restart. Try again"
        }
        // `cm_match_req` and `cm_rep_handler` know a connection by the adapter's GUID and the QP's
        // number, and start to disconnect the older one.
        STALE_CONNECTION => {
            "its kernel still had a connection to this queue pair's number, as happens when this \
             host has restarted. It is closing that one now, so try again. If it happens again, \
             drop the earlier `Connection` of this queue pair on both sides, and check that no \
             other host has this adapter's GUID (`ibv_devices`)"
        }
        INVALID_GID => {
            "it cannot make a path back to us from the address that was called. On that host, \
             check the route to our address (`ip route get`) and the GIDs (`qpair devices`)"
        }
        13 => "it does not accept the path's LID. Check the subnet manager, and try again",
        14 => "it does not accept the service level. Choose another with `Attrs::path`",
        15 => "it does not accept the traffic class. Choose another with `Attrs::path`",
        16 => "it does not accept the path's hop limit. Check that it allows routed connections",
        17 => "it does not accept the path's rate. Compare the speeds of both links",
        INVALID_ALTERNATE_GID | 19..=23 | 33 => {
            "it cannot use the alternate path that the subnet manager gave. Check the fabric's \
             second route"
        }
        24 | 25 => REDIRECTED,
        26 => "the path's MTU is too large for it. Set `QpConfig::max_mtu` to its port's MTU",
        27 => "it cannot serve that many reads at once. Lower `QpConfig::initiator_depth`",
        29 => {
            "it does not accept retries without end when a receive is missing, which qpair always \
             asks for. Connect over a stream instead"
        }
        31 => OTHER_VERSION,
        32 => "it does not accept the flow label. Choose another with `Attrs::path`",
        VENDOR_OPTION => {
            "its program needs options of one vendor (ECE) that we did not offer. Turn them off \
             there"
        }
        _ => UNKNOWN,
    };
    format!(" (the InfiniBand CM's reason {reason}){}: {meaning}", saying(data).unwrap_or_default())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn peer() -> SocketAddr {
        ([192, 0, 2, 1], 7471).into()
    }

    #[test]
    fn every_reason_has_its_own_advice_and_only_one_blames_the_mtu() {
        for reason in (1..=33).chain([VENDOR_OPTION]) {
            let error = of_request(peer(), reason, b"why\0\0".to_vec());
            let text = error.to_string();
            assert!(!text.contains(UNKNOWN), "{text}");
            assert_eq!(text.contains("MTU"), reason == 26, "{text}");
            if reason != INVALID_SERVICE {
                assert_eq!(error.kind(), ErrorKind::Rejected);
                assert_eq!(error.rejection_data(), Some(&b"why\0\0"[..]));
                assert!(text.contains("saying \"why\""), "{text}");
            }
        }
        assert!(of_request(peer(), 99, Vec::new()).to_string().contains("reason 99): qpair does"));
    }

    #[test]
    fn a_lookup_that_was_answered_is_not_said_to_have_had_no_answer() {
        for status in 2..=6 {
            assert_eq!(of_lookup(peer(), status, Vec::new()).kind(), ErrorKind::Rejected);
        }
    }

    #[test]
    fn a_client_is_said_to_have_given_up_only_if_it_has() {
        for reason in [TIMEOUT, BY_CONSUMER, STALE_CONNECTION, 27] {
            let error = of_acceptance(peer(), reason, b"");
            assert_eq!(error.kind(), ErrorKind::PeerVanished);
            let gave_up = [TIMEOUT, BY_CONSUMER].contains(&reason);
            assert_eq!(error.to_string().contains("gave up"), gave_up, "{error}");
        }
    }
}
