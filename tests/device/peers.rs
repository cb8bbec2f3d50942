//! The library against rdma-core's own tools. Their ports of rdma_cm are 20500 to 20999.

#[cfg(feature = "cm")]
mod rdma_cm;
mod srq_pingpong;
#[cfg(feature = "cm")]
mod udaddy;
