{
  global:
    GetPjrtApi;
    Yonder*;
  local: *;
};
