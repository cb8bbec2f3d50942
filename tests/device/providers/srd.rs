//! EFA's SRD.

mod failures;
mod lives;
mod pages;
mod states;
mod traffic;
mod unsolicited;

use std::process::Command;

use qpair::*;

use crate::support::*;

/// One end, with a domain and a CQ of its own.
struct End {
    rig: Rig,
    qp: Qp<Rts, Srd>,
    to_peer: AddressHandle,
}

fn ready(rig: &Rig, config: QpConfig) -> Qp<Rts, Srd> {
    rig.init::<Srd>(config).into_rtr().unwrap().into_rts().unwrap()
}

fn ends_with(config: QpConfig) -> [End; 2] {
    let both = [Rig::new(), Rig::new()].map(|rig| (ready(&rig, config.clone()), rig));
    let mut peers = both.each_ref().map(|(qp, _)| qp.endpoint()).into_iter().rev();
    both.map(|(qp, rig)| End {
        to_peer: qp.address_handle(&peers.next().unwrap()).unwrap(),
        qp,
        rig,
    })
}

fn ends() -> [End; 2] {
    ends_with(QpConfig::default())
}

impl End {
    fn exposed(&self, bytes: &[u8], access: Access) -> Region<Exposed> {
        let region = self.rig.pd.expose(Allocation::new(bytes.len()).unwrap(), access).unwrap();
        region.write(0, bytes).unwrap();
        region
    }

    #[track_caller]
    fn assert_reaches(&mut self, peer: &mut End) {
        peer.qp.post_recv(1, peer.rig.pd.alloc(64).unwrap()).unwrap();
        self.qp.post_send_to(2, self.rig.buffer(b"proof"), &self.to_peer).unwrap();
        self.rig.succeed::<1>();
        assert_eq!(bytes(&peer.rig.succeed::<1>()[0]), b"proof");
    }
}

/// Runs the other tests, and those of UD on EFA, again on simulated cards of older kinds.
#[test]
fn older_cards_pass_too() {
    needs!(Srd);
    if facts().in_kernel {
        return;
    }
    for (rdma, flush) in [("read", "destroy"), ("none", "error")] {
        let mut tests = Command::new(std::env::current_exe().unwrap());
        tests.args(["providers::srd::", "providers::efa::", "--skip", "older_cards"]);
        let run = tests.env("QPAIR_SIM_EFA_RDMA", rdma).env("QPAIR_SIM_EFA_FLUSH", flush).output();
        let run = run.unwrap();
        assert!(run.status.success(), "{}", String::from_utf8_lossy(&run.stdout));
    }
}
