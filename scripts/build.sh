# shellcheck shell=bash
install_targets //server:yonderd //client/cli:yonder //client/pjrt:libyonder_pjrt.so
