use std::time::Duration;

use qpair::{Device, Qp, QpConfig, Rc, Rtr, Rts};

fn main() -> qpair::Result<()> {
    let device = Device::open_default()?; // an active port and a usable GID
    let pd = device.alloc_pd()?;
    let mut cq = device.create_cq(256)?;

    let a = pd.create_qp::<Rc>(&cq, QpConfig::default())?.into_init()?;
    let mut b = pd.create_qp::<Rc>(&cq, QpConfig::default())?.into_init()?;
    b.post_recv(1, pd.alloc(64)?)?;

    let at_a = a.endpoint(); // what the two sides exchange
    let at_b = b.endpoint();
    let _b: Qp<Rtr> = b.into_rtr(&at_a)?;
    let mut a: Qp<Rts> = a.into_rtr(&at_b)?.into_rts()?;
    a.post_send(2, pd.alloc_from(b"hello")?)?;

    for _ in 0..2 {
        let done = cq.wait(Duration::from_secs(1))?; // tag, result and the buffer, back again
        done.result()?;
        println!("{done:?}");
    }
    Ok(())
}
