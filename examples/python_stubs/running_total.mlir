// Receives `count` numbers from the host, sends back the total after each, and returns the last.
func.func @main(%count: tensor<i32>) -> tensor<f32> {
  %none = stablehlo.constant dense<0> : tensor<i32>
  %zero = stablehlo.constant dense<0.0> : tensor<f32>
  %start = stablehlo.after_all : !stablehlo.token
  %end:3 = stablehlo.while(%i = %none, %total = %zero, %token = %start)
      : tensor<i32>, tensor<f32>, !stablehlo.token
  cond {
    %more = stablehlo.compare LT, %i, %count : (tensor<i32>, tensor<i32>) -> tensor<i1>
    stablehlo.return %more : tensor<i1>
  } do {
    %term, %received = "stablehlo.recv"(%token) {
      channel_handle = #stablehlo.channel_handle<handle = 1, type = 3>, is_host_transfer = true,
      mhlo.frontend_attributes = {_xla_host_transfer_rendezvous = "term"}
    } : (!stablehlo.token) -> (tensor<f32>, !stablehlo.token)
    %sum = stablehlo.add %total, %term : tensor<f32>
    %sent = "stablehlo.send"(%sum, %received) {
      channel_handle = #stablehlo.channel_handle<handle = 2, type = 2>, is_host_transfer = true,
      mhlo.frontend_attributes = {_xla_host_transfer_rendezvous = "total"}
    } : (tensor<f32>, !stablehlo.token) -> !stablehlo.token
    %one = stablehlo.constant dense<1> : tensor<i32>
    %next = stablehlo.add %i, %one : tensor<i32>
    stablehlo.return %next, %sum, %sent : tensor<i32>, tensor<f32>, !stablehlo.token
  }
  return %end#1 : tensor<f32>
}
