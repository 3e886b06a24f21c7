use prost::Message;

use super::*;
use crate::export::queue::{CAPACITY_BYTES, Queue};

fn with_long_paths(count: usize) -> Vec<KernelSpan> {
    (0..count).map(|n| write_to(&format!("{n:4096}"))).collect()
}

#[tokio::test]
async fn batches_of_the_longest_paths_stay_far_below_four_mebibytes() {
    let queue = Queue::new(CAPACITY_BYTES);
    assert_eq!(queue.push(with_long_paths(2_000)), 0);
    queue.close();
    let mut drained = 0;
    while let Some(batch) = queue.next().await {
        assert!(batch.encode().encoded_len() < 2 << 20);
        drained += batch.spans.len();
    }
    assert_eq!(drained, 2_000);
}

#[tokio::test]
async fn paths_count_against_the_capacity_until_they_leave() {
    let queue = Queue::new(100 << 10);
    let kept = 100 - queue.push(with_long_paths(100));
    assert!((20..25).contains(&kept), "{kept}");
    assert_eq!(queue.next().await.unwrap().spans.len(), kept);
    assert_eq!(queue.push(with_long_paths(kept)), 0);
}
